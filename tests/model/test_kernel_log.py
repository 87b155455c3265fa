import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuwatch.model.kernel_log import KernelXid, parse_xid, pci_address


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("NVRM: Xid (0000:03:00): 14, Channel 00000001", KernelXid("0000:03:00", 14, False, None)),
        (
            "NVRM: Xid (PCI:0000:9B:00): 119, pid=7, name=top, Timeout",
            KernelXid("0000:9b:00", 119, False, None),
        ),
        (
            "NVRM: Xid (PCI:0008:01:00): 149, NETIR Fatal XC0 i0 Link 08",
            KernelXid("0008:01:00", 149, False, True),
        ),
        (
            "NVRM: Xid (PCI:0008:01:00): 145, RLW Nonfatal XC0 i0 Link 00",
            KernelXid("0008:01:00", 145, False, False),
        ),
        (
            "nvidia-nvswitch3: SXid (PCI:0000:c4:00.0): 12028, Non-fatal, x",
            KernelXid("0000:c4:00", 12028, True, False),
        ),
        ("NVRM: GPU 0000:29:00.0: GPU has fallen off the bus.", KernelXid("0000:29:00", 79, False, None)),
        ("NVRM: GPU at PCI:0000:29:00: GPU-1234", None),
    ],
)
def test_reads_each_form(message, expected):
    assert parse_xid(message) == expected


def test_a_process_cannot_name_itself_into_a_fatal_error():
    assert (
        parse_xid("NVRM: Xid (PCI:0000:01:00): 145, pid=9, name=Fatal, RLW Nonfatal Link 00").fatal is False
    )


@given(st.integers(0, 0xFFFF), st.integers(0, 255), st.integers(0, 31), st.integers(1, 999), st.text())
def test_the_log_and_nvml_agree_on_an_address_whatever_text_follows(domain, bus, device, code, text):
    found = parse_xid(f"NVRM: Xid (PCI:{domain:04x}:{bus:02x}:{device:02x}): {code}, {text}")

    assert (found.address, found.code) == (pci_address(f"{domain:08X}:{bus:02X}:{device:02X}.0"), code)


def test_a_file_name_that_the_kernel_quotes_is_no_xid():
    assert parse_xid("a[7]: segfault at 0 ip 1 sp 2 error 4 in NVRM: Xid (PCI:0000:01:00): 79, x") is None
