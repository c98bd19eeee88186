"""Cuts the device's power in mid-save, boots it again, and compares its end with the host's."""

import json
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


def newest_checkpoint(folder: Path) -> Path:
    """Each half of the flash starts with a safetensors file, whose header gives its length."""
    flash, files = (folder / "flash.bin").read_bytes(), []
    for index, half in enumerate([flash[: FLASH_BYTES // 2], flash[FLASH_BYTES // 2 :]]):
        start = 8 + int.from_bytes(half[:8], "little")
        size = max(tensor["data_offsets"][1] for tensor in json.loads(half[8:start]).values())
        files.append(folder / f"slot{index}.safetensors")
        files[-1].write_bytes(half[: start + size])
    return max(files, key=lambda file: firmstep.load_checkpoint(file).groups[0].step_count)


def main(build: Path) -> None:
    device, host = blank_board(build / "device"), blank_board(build / "host")
    firmware = [*QEMU, build / "digits.elf"]
    (device / "power.bin").write_bytes(BYTES_BEFORE_THE_CUT.to_bytes(4, "little"))
    boot("Cortex-M4F, first boot", firmware, device, POWER_FAILED)
    (device / "power.bin").unlink()
    boot("Cortex-M4F, second boot", firmware, device)
    boot("This computer, unbroken", [build / "digits_host"], host)

    file = newest_checkpoint(device)
    checkpoint = firmstep.load_checkpoint(file)
    print(f"\nPython opens {file}, at step {checkpoint.groups[0].step_count}:")
    for name, weights in checkpoint.params.items():
        print(f"  {name} {weights.shape}")
    if file.read_bytes() != newest_checkpoint(host).read_bytes():
        sys.exit("the device's last checkpoint differs from the host's")
    print("Its weights and moments have the same bits as the host's.\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
