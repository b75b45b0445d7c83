"""A stand-in for the Objective-C runtime, in front of the fake Metal. It counts references as Cocoa does.

What `new...` and MTLCopyAllDevices give is the caller's to release, and any other object goes with the
innermost autorelease pool. A selector that an object does not know would end a real process.
"""

import ctypes
import itertools
import threading
from types import SimpleNamespace

from fake_drivers.machine import Refusal
from fake_drivers.metal import Buffer, Commands, Encoder, Options, Size

_METAL, _OBJC = "/System/Library/Frameworks/Metal.framework/Metal", "/usr/lib/libobjc.A.dylib"
# Only the C compiler knows where a structure is passed.
SOURCES = {
    _OBJC: """
typedef struct { word width, height, depth; } size;
word objc_msgSend(word receiver, const char *selector, ...) {
    union { word words[6]; size sizes[2]; } x = {{0}};
    int count = 0, takes_sizes = !strncmp(selector, "dispatchThreadgroups:", 21);
    va_list rest;
    va_start(rest, selector);
    for (const char *at = selector; (at = strchr(at, ':')); at++, count++) {
        if (takes_sizes) x.sizes[count] = va_arg(rest, size);
        else x.words[count] = va_arg(rest, word);
    }
    va_end(rest);
    word *w = x.words;
    return to_deliver(receiver, (word)selector, w[0], w[1], w[2], w[3], w[4], w[5], 0, 0, 0);
}
"""
}
# A letter for each argument: an object, a number, a BOOL, a C string, bytes, a place for an error, a size.
_SELECTORS = {
    **dict.fromkeys(["new", "count", "name", "isLowPower", "newCommandQueue", "maxBufferLength"], ""),
    **dict.fromkeys(
        ["maxThreadgroupMemoryLength", "maxTotalThreadsPerThreadgroup", "threadExecutionWidth"], ""
    ),
    **dict.fromkeys(["commandBuffer", "blitCommandEncoder", "computeCommandEncoder", "endEncoding"], ""),
    **dict.fromkeys(["commit", "waitUntilCompleted", "error", "code", "localizedDescription"], ""),
    **dict.fromkeys(["contents", "UTF8String", "retain", "release"], ""),
    "stringWithUTF8String:": "s",
    "objectAtIndex:": "n",
    "setFastMathEnabled:": "b",
    "setLanguageVersion:": "n",
    "newLibraryWithSource:options:error:": "ooe",
    "newFunctionWithName:": "o",
    "newComputePipelineStateWithFunction:error:": "oe",
    "newBufferWithLength:options:": "nn",
    "copyFromBuffer:sourceOffset:toBuffer:destinationOffset:size:": "ononn",
    "setComputePipelineState:": "o",
    "setBuffer:offset:atIndex:": "onn",
    "setBytes:length:atIndex:": "ynn",
    "dispatchThreadgroups:threadsPerThreadgroup:": "zz",
}
_MAY_GIVE_NIL = ("new", "commandBuffer", "blitCommandEncoder", "computeCommandEncoder", "stringWith")
_STRAY_BITS = 0x5A5A00  # of a register that returns a BOOL
_MOST_COMMAND_BUFFERS = 64  # that a queue lends before it blocks
_selectors = {}


def libraries(machine):
    machine.api.objc = runtime = Runtime(machine)
    return {
        _METAL: {"MTLCopyAllDevices": lambda *_: runtime.owned(machine.api.MTLCopyAllDevices())},
        _OBJC: {
            "objc_getClass": lambda name, *_: runtime.classes[ctypes.string_at(name)],
            "sel_registerName": _register,
            "objc_autoreleasePoolPush": runtime.push,
            "objc_autoreleasePoolPop": runtime.pop,
            "deliver": runtime.deliver,
        },
    }


def _register(name, *_):
    text = ctypes.string_at(name)
    return ctypes.addressof(_selectors.setdefault(text, ctypes.create_string_buffer(text)))


class _Thread(threading.local):
    def __init__(self):
        self.pools = []


class Runtime:
    def __init__(self, machine):
        self.machine, self.thread, self.objects = machine, _Thread(), {}
        self._handles = itertools.count(0x7C0000000000, 16)
        self.classes = {name: next(self._handles) for name in (b"NSString", b"MTLCompileOptions")}
        methods = SimpleNamespace(stringWithUTF8String_=str), SimpleNamespace(new=Options)
        self._class_objects = dict(zip(self.classes.values(), methods))

    def owned(self, thing):
        handle = next(self._handles)
        self.objects[handle] = SimpleNamespace(thing=thing, references=1, text=None)
        return handle

    def autoreleased(self, thing):
        self.machine.check(self.thread.pools, "with no autorelease pool, an object leaks")
        self.thread.pools[-1].append(handle := self.owned(thing))
        if isinstance(thing, Commands):
            lent = sum(isinstance(x.thing, Commands) for x in list(self.objects.values()))
            self.machine.check(lent <= _MOST_COMMAND_BUFFERS, "too many command buffers are held")
        return handle

    def push(self, *_):
        self.thread.pools.append([])
        self.machine.api.thread.pools += 1
        return id(self.thread.pools[-1])

    def pop(self, token, *_):
        self.machine.check(token == id(self.thread.pools[-1]), "pools are popped out of order")
        self.machine.api.thread.pools -= 1
        for handle in self.thread.pools.pop():
            self._release(handle)

    def deliver(self, receiver, selector, *words):
        name = ctypes.string_at(selector)
        self.machine.check(ctypes.addressof(_selectors[name]) == selector, "a selector was not registered")
        name = name.decode()
        self.machine.check(self.thread.pools, f"{name} is sent with no autorelease pool")
        if not receiver:
            return 0
        if name == "release":
            return self._release(receiver)
        if name == "retain":
            self._record(receiver).references += 1
            return receiver
        if name == "UTF8String":
            record = self._record(receiver)
            record.text = record.text or ctypes.create_string_buffer(record.thing.encode())
            return ctypes.addressof(record.text)
        thing, letters = self._class_objects.get(receiver) or self._record(receiver).thing, _SELECTORS[name]
        arguments = [self._argument(letter, words, k) for k, letter in enumerate(letters)]
        try:
            result = self._send(thing, name, arguments)
        except Refusal:
            result = (None, None) if "e" in letters else None
        if "e" in letters:
            result, error = result
            if error and (place := words[letters.index("e")]):
                ctypes.c_int64.from_address(place).value = self.autoreleased(error)
        if isinstance(result, bool):
            return _STRAY_BITS | result
        if result is None or isinstance(result, int):
            return result
        return self.owned(result) if name.startswith("new") else self.autoreleased(result)

    def _send(self, thing, name, arguments):
        match thing, name:
            case list(), "count":
                return len(thing)
            case list(), "objectAtIndex:":
                return thing[arguments[0]]
            case Buffer(), "contents":
                return thing.contents().record.data.ctypes.data
        method = getattr(thing, name.replace(":", "_"))
        if name.startswith(_MAY_GIVE_NIL):
            return self.machine.attempt(name, lambda: method(*arguments))
        return method(*arguments)

    def _argument(self, letter, words, k):
        match letter:
            case "o":
                return self._record(words[k]).thing
            case "b":
                return bool(words[k] & 0xFF)
            case "s":
                return ctypes.string_at(words[k]).decode()
            case "y":
                return ctypes.string_at(words[k], words[k + 1])
            case "z":
                return Size(*words[3 * k : 3 * k + 3])
        return None if letter == "e" else words[k]

    def _record(self, handle):
        self.machine.check(handle in self.objects, f"{handle:#x} is nil, or not a live object")
        return self.objects[handle]

    def _release(self, handle):
        record = self._record(handle)
        record.references -= 1
        if not record.references:
            is_open = isinstance(record.thing, Encoder) and record.thing.commands.state == "encoding"
            self.machine.check(not is_open, "an encoder is dropped while it is open")
            del self.objects[handle]
