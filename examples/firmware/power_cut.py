"""Cuts the device's power in mid-save, boots it again, and compares its end with the host's."""

import subprocess
import sys
from pathlib import Path

import firmstep

QEMU = ["qemu-system-arm", "-M", "mps2-an386", "-nographic", "-semihosting", "-kernel"]
FLASH_BYTES, POWER_FAILED = 64 * 1024, 75  # as in flash.c
BYTES_BEFORE_THE_CUT = 100_001


def blank_board(folder: Path) -> Path:
    folder.mkdir(exist_ok=True)
    (folder / "flash.bin").write_bytes(b"\xff" * FLASH_BYTES)
    return folder


def boot(title: str, command: list[str | Path], folder: Path, expected: int = 0) -> None:
    print(f"\n{title}", flush=True)
    pipes = {"stdin": subprocess.DEVNULL, "stderr": subprocess.STDOUT}
    status = subprocess.run(command, cwd=folder, **pipes).returncode
    if status != expected:
        sys.exit(f"it ended with status {status}, not {expected}")


def newest_checkpoint(folder: Path) -> bytes:
    """Takes it out of the dump of the flash, into a file of its own."""
    firmstep.save_checkpoint(firmstep.load_checkpoint(folder / "flash.bin"), folder / "last.fstep")
    return (folder / "last.fstep").read_bytes()


def main(build: Path) -> None:
    device, host = blank_board(build / "device"), blank_board(build / "host")
    firmware = [*QEMU, build / "digits.elf"]
    (device / "power.bin").write_bytes(BYTES_BEFORE_THE_CUT.to_bytes(4, "little"))
    boot("Cortex-M4F, first boot", firmware, device, POWER_FAILED)
    (device / "power.bin").unlink()
    boot("Cortex-M4F, second boot", firmware, device)
    boot("This computer, unbroken", [build / "digits_host"], host)

    checkpoint = firmstep.load_checkpoint(device / "flash.bin")
    print(f"\nPython opens the device's flash, at step {checkpoint.groups[0].step_count}:")
    for name, weights in checkpoint.params.items():
        print(f"  {name} {weights.shape}")
    if newest_checkpoint(device) != newest_checkpoint(host):
        sys.exit("the device's last checkpoint differs from the host's")
    print("Its weights and moments have the same bits as the host's.\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
