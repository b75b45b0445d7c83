"""What a vendor's compiler makes of one kernel."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Binary:
    image: bytes = field(repr=False)  # a cubin, an HSACO, or the text itself where the driver compiles
    registers: int = 0  # of one thread, as the vendor's compiler reports; 0 where that is not known
    spilled_bytes: int = 0
