"""What each Xid means for the operator. The codes are NVIDIA's; the classes are our judgement."""

from dataclasses import dataclass

OFF_BUS = 79
FIRST_SXID = 10_000


@dataclass(frozen=True, slots=True)
class Xid:
    cause: str
    meaning: str
    fatal: bool = True
    """The GPU needs a reset or a repair before it can be trusted with more work."""


XIDS = {
    8: Xid("application", "channel timeout", fatal=False),
    13: Xid("application", "graphics engine exception", fatal=False),
    31: Xid("application", "memory page fault", fatal=False),
    43: Xid("application", "channel stopped", fatal=False),
    46: Xid("firmware", "GPU stopped processing"),
    48: Xid("memory", "double-bit ECC error"),
    54: Xid("power", "auxiliary power is not connected"),
    62: Xid("firmware", "microcontroller halted"),
    64: Xid("memory", "row remapping failed"),
    68: Xid("application", "video decoder exception", fatal=False),
    69: Xid("application", "engine class error", fatal=False),
    74: Xid("link", "NVLink error"),
    OFF_BUS: Xid("off_bus", "fallen off the bus"),
    92: Xid("memory", "high rate of single-bit ECC errors", fatal=False),
    94: Xid("memory", "contained memory error", fatal=False),
    95: Xid("memory", "uncontained memory error"),
    109: Xid("application", "context switch timeout", fatal=False),
    110: Xid("firmware", "security fault"),
    119: Xid("firmware", "GSP timeout"),
    120: Xid("firmware", "GSP error"),
    121: Xid("link", "chip-to-chip link error", fatal=False),
    136: Xid("link", "link training failed"),
    137: Xid("application", "NVLink privilege error", fatal=False),
    140: Xid("memory", "unrecovered ECC error"),
    143: Xid("firmware", "GPU initialisation failed"),
    # Their log lines say whether they are fatal; the bare code does not.
    **{code: Xid("link", "NVLink 5 error", fatal=False) for code in range(144, 151)},
    155: Xid("link", "NVLink software error"),
    156: Xid("firmware", "resource retirement"),
    158: Xid("firmware", "GPU fatal timeout"),
    171: Xid("memory", "uncorrectable DRAM error"),
    172: Xid("memory", "uncorrectable SRAM error"),
}

FATAL_XIDS = frozenset(code for code, xid in XIDS.items() if xid.fatal)
# Whatever their log lines say.
FATAL_SXIDS = frozenset({10003, 12020, 22003, 22011, *range(23001, 23018)})

# These accompany another Xid or record routine upkeep, and mean nothing alone.
SIDE_EFFECTS = frozenset({45, 63, 154})
