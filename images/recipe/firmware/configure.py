"""Narrows edk2's platform for TDX to what a direct kernel boot needs. Run it in edk2's folder.

Each edit states how often it applies, so a new edk2 that has moved the code fails the build.
"""

import re
from pathlib import Path

PLATFORM = "OvmfPkg/IntelTdx/IntelTdxX64"
LISTED = Path(__file__).with_name("modules").read_text().splitlines()
MODULES = {line for line in LISTED if line and not line.startswith("#")}
# The host's other files are not measured, and would reach parsers and switches. The ACPI table
# loader is measured, and so is each file that it names.
HOST_FILES = (
    *("etc/e820", "etc/reserved-memory-end", "etc/boot/kernel"),
    *("etc/table-loader", "etc/acpi/rsdp", "etc/acpi/tables", "etc/tpm/log"),
)


def edit(path: str, pattern: str, replacement: str, times: int = 1) -> None:
    text, count = re.subn(pattern, replacement, Path(path).read_text(), flags=re.MULTILINE)
    if count != times:
        raise SystemExit(f"{path} matches {pattern!r} {count} times, and not {times}")
    Path(path).write_text(text)


def keep_modules(path: str, entry: str) -> None:
    """`entry` matches one module's entry in the file, with the module's path as its group."""
    text = Path(path).read_text()
    if missing := MODULES - set(re.findall(entry, text, re.MULTILINE)):
        raise SystemExit(f"{path} lacks {', '.join(sorted(missing))}")
    kept = re.sub(entry, lambda found: found[0] * (found[1] in MODULES), text, flags=re.MULTILINE)
    Path(path).write_text(kept)


keep_modules(f"{PLATFORM}.fdf", r"^ *INF .*?(\S+\.inf) *$")
keep_modules(f"{PLATFORM}.dsc", r"^ *([\w/]+\.inf) *(?:\{[^}]*\})?$")
edit(f"{PLATFORM}.fdf", r"^!include .*/(Shell|OvmfRng)Dxe\.fdf\.inc$", "", 2)
edit(f"{PLATFORM}.dsc", r"^!include .*/(Shell|OvmfRng)Components\.dsc\.inc$", "", 2)
edit(f"{PLATFORM}.dsc", r"^( *(QemuLoadImage|NvVarsFile)Lib\|).*", r"\1Otro/loader.inf", 2)

unlisted = " && ".join(f'AsciiStrCmp (Name, "{name}")' for name in HOST_FILES)
edit(
    "OvmfPkg/Library/QemuFwCfgLib/QemuFwCfgLib.c",
    r"^ *QemuFwCfgSelectItem \(QemuFwCfgItemFileDir\);",
    rf"if ({unlisted}) {{ return RETURN_NOT_FOUND; }}\n\g<0>",
)
# The host could otherwise pose as another machine, whose ACPI tables take another path.
edit(
    "OvmfPkg/Library/PeilessStartupLib/PeilessStartup.c",
    r"PciRead16 \(OVMF_HOSTBRIDGE_DID\)",
    "INTEL_Q35_MCH_DEVICE_ID",
)
# edk2 ignores devices' option ROMs in a TD. A rehearsal does the same.
edit(
    "OvmfPkg/IncompatiblePciDeviceSupportDxe/IncompatiblePciDeviceSupport.c",
    r"if \(CcProbe \(\)\)",
    "if (TRUE)",
    2,
)
