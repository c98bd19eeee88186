"""Cuts the device's power in mid-save, boots it again, and compares its end with Python's."""

import subprocess
import sys
from pathlib import Path

from prepare import BATCH, EPOCHS, SETTINGS, digits

import firmstep

QEMU = ["qemu-system-arm", "-M", "mps2-an386", "-nographic", "-semihosting", "-kernel"]
FLASH_BYTES, POWER_FAILED = 96 * 1024, 75  # as in flash.c
BYTES_BEFORE_THE_CUT = 100_001


def boot(title: str, build: Path, expected: int = 0) -> None:
    print(f"\n{title}", flush=True)
    pipes = {"stdin": subprocess.DEVNULL, "stderr": subprocess.STDOUT}
    status = subprocess.run([*QEMU, "digits.elf"], cwd=build, **pipes).returncode
    if status != expected:
        sys.exit(f"it ended with status {status}, not {expected}")


def main(build: Path) -> None:
    (build / "flash.bin").write_bytes(b"\xff" * FLASH_BYTES)
    (build / "power.bin").write_bytes(BYTES_BEFORE_THE_CUT.to_bytes(4, "little"))
    boot("Cortex-M4F, first boot", build, POWER_FAILED)
    (build / "power.bin").unlink()
    boot("Cortex-M4F, second boot", build)

    session = firmstep.load_program(build / "digits.fprog").session(**SETTINGS)
    session.fit(*digits()["adaptation"], epochs=EPOCHS, batch_size=BATCH, shuffle=False)
    session.optimizer.save(build / "python.fstep")
    checkpoint = (build / "python.fstep").read_bytes()
    if checkpoint not in (build / "flash.bin").read_bytes():
        sys.exit("the device's last checkpoint differs from Python's")
    print(f"\nPython's unbroken run ends with the same {len(checkpoint):,} bytes of checkpoint.\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
