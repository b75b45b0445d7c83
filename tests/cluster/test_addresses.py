"""What is refused, is refused from its text alone. No test here can open a socket or look a name up."""

import shlex
import socket
import sys

import pytest
from small_models import convolution

import tilewright as tw
from tilewright.cli import main
from tilewright.cluster.security import listening_address, scheduler_address


@pytest.fixture(autouse=True)
def no_network(monkeypatch, tmp_path):
    def forbidden(*_, **__):
        pytest.fail("the network was touched")

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(socket.socket, "__init__", forbidden)
    for name in ("getaddrinfo", "gethostbyname", "gethostbyname_ex", "gethostbyaddr", "getnameinfo"):
        monkeypatch.setattr(socket, name, forbidden)


@pytest.mark.parametrize(
    ("text", "tls", "full"),
    [
        ("localhost", False, "tcp://127.0.0.1:8786"),
        ("TCP://127.0.0.2:99/", False, "tcp://127.0.0.2:99"),
        ("[0::1]:99", False, "tcp://[::1]:99"),
        ("[::ffff:127.0.0.1]", False, "tcp://127.0.0.1:8786"),
        ("board.example", True, "tls://board.example:8786"),
        ("tls://192.0.2.1:99", True, "tls://192.0.2.1:99"),
    ],
)
def test_an_address_is_spelt_in_full(text, tls, full):
    assert scheduler_address(text, tls) == full


@pytest.mark.parametrize(
    "text",
    ["", ":8786", "::1", "[1:]", "ws://127.0.0.1", "inproc://a", "127.0.0.1:0", "127.0.0.1:65536", 8786],
)
def test_what_is_no_address_is_refused(text):
    with pytest.raises(tw.InputError, match="is not a scheduler's address"):
        scheduler_address(text, True)


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "[::]", "::ffff:0.0.0.0", "", "0", "0x0", "board.example"])
def test_even_with_certificates_only_one_interface_is_listened_on(host):
    with pytest.raises(tw.InputError, match=r"every interface|is an IP address of this machine"):
        listening_address(host, 0, tls=True)


@pytest.mark.parametrize(
    ("command", "reason"),
    [
        ("scheduler --host 192.0.2.1", "192.0.2.1 is not a loopback address"),
        ("scheduler --host 2001:db8::1", "tilewright certificates"),
        ("scheduler --port 70000", "up to 65535"),
        ("worker --scheduler 192.0.2.1", "not a loopback address"),
        ("worker --scheduler 127.0.0.1 --host 192.0.2.1", "not a loopback address"),
        ("worker --scheduler 192.0.2.1 --certificates keys", "same network with --host"),
        ("tune m.onnx --scheduler 127.0.0.1.example", "not a loopback address"),
        ("tune m.onnx --scheduler tls://192.0.2.1", "needs certificates"),
        ("tune m.onnx --scheduler tcp://192.0.2.1 --certificates keys", "would not use the certificates"),
        ("tune m.onnx --scheduler tls://192.0.2.1 --certificates keys", "cannot load ca.pem and client.pem"),
        ("run m.onnx --scheduler localhost.example", "not a loopback address"),
        ("run m.onnx --scheduler localhost --profile", "--profile"),
        ("run m.onnx --scheduler localhost --device 1", "--device"),
        ("compile m.onnx --scheduler tcp://192.0.2.1:8786", "not a loopback address"),
        ("compile m.onnx --certificates keys", "give its address"),
    ],
)
def test_an_unsafe_command_is_refused_before_the_network_is_touched(capsys, command, reason):
    assert main(shlex.split(command)) == 1
    assert reason in capsys.readouterr().err


def test_python_is_refused_in_the_same_way():
    with pytest.raises(tw.InputError, match="not a loopback address"):
        tw.tune(convolution()[0], records="r.jsonl", scheduler="192.0.2.1")
    with pytest.raises(tw.InputError, match="not a loopback address"):
        tw.compile(convolution()[0], scheduler="192.0.2.1")


@pytest.mark.parametrize(
    "command",
    ["scheduler", "worker --scheduler localhost", "tune m.onnx --scheduler localhost", "certificates k"],
)
def test_without_the_extra_the_error_says_what_to_install(capsys, monkeypatch, command):
    for name in ("distributed", "cryptography"):
        monkeypatch.setitem(sys.modules, name, None)
    assert main(command.split()) == 1
    assert "pip install 'cryptography>=42' 'distributed" in capsys.readouterr().err
