"""Runs commands in a memory cgroup of a real kernel, which boots under QEMU's emulation.

    with Guest(2) as guest:
        done = guest.run([sys.executable, "-c", "b'x' * 2**30"], limit=100 * 2**20)
        assert (done.returncode, done.oom_kills) == (-9, 1)

The guest sees the system, the Python and the checkout read-only, at their usual paths. It caches
them, so it may miss a change made after its boot. /scratch is an ext4 disk, and /dev/vdb is a
blank one for swap. Both last as long as the guest.
"""

import contextlib
import dataclasses
import fcntl
import hashlib
import json
import lzma
import os
import platform
import re
import select
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
CHECKOUT = HERE.parents[1]
CACHE = CHECKOUT / "build" / "guest"
SYSTEM_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"
# Each program, and the Debian package that has it.
PROGRAMS = {
    "qemu-system-x86_64": "qemu-system-x86",
    "busybox": "busybox-static",
    "cpio": "cpio",
    "mkfs.ext4": "e2fsprogs",
    "setpriv": "util-linux",
    "apt-get": "apt",
    "dpkg-deb": "dpkg",
}
# In an order that loads. The cloud kernel is smaller, but has no 9p.
MODULES = (
    *("virtio_ring", "virtio", "virtio_pci_legacy_dev", "virtio_pci_modern_dev", "virtio_pci"),
    *("virtio_blk", "virtio_console"),
    *("netfs", "fscache", "9pnet", "9pnet_virtio", "9p"),
    *("crc16", "crc32c_generic", "mbcache", "jbd2", "ext4"),
)
# The oldest that NumPy accepts. Emulated AVX and `rep stosb` fill memory at half its speed.
CPU = "Nehalem,+rdrand"
# microvm boots faster, but hangs on a busy host: it has no timer to calibrate the TSC against.
MACHINE = "pc,smm=off"
# With norandmaps each process has its code at the same addresses, so QEMU translates it once.
KERNEL_OPTIONS = (
    "console=ttyS0 quiet panic=-1 reboot=t mitigations=off init_on_alloc=0 cryptomgr.notests "
    "no_timer_check tsc=reliable norandmaps"
)
ENVIRONMENT = {
    "PATH": f"{sys.prefix}/bin:{SYSTEM_PATH}",
    "HOME": "/scratch",
    "TMPDIR": "/scratch",
    "LANG": "C.UTF-8",
}
BOOT_SECONDS = 120
CLEAN_UP_SECONDS = 30


class GuestError(RuntimeError):
    """The guest, or the shell text given to it, failed."""


@dataclasses.dataclass(frozen=True)
class Result:
    args: list[str]
    returncode: int
    stdout: str
    stderr: str
    oom_kills: int


def why_unavailable():
    """Why no guest can run on this machine, or None if one can."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        return f"the guest needs Linux on x86_64, not {sys.platform} on {platform.machine()}"
    if missing := [package for name, package in PROGRAMS.items() if not _which(name)]:
        return f"the guest needs these Debian packages: {' '.join(missing)}"
    if not _image_folder().exists() and not _kernel_package():
        return "the guest needs Debian's linux-image-amd64, which apt does not list"
    return None


class Guest:
    """A booted machine with version 1 or 2 of cgroups. It dies with the thread that enters it."""

    def __init__(self, version, cpus=1):
        if version not in (1, 2):
            raise ValueError(f"expected version 1 or 2 of cgroups, got {version!r}")
        self.version = version
        self.cpus = cpus

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            # Files without names, so that a killed test leaves nothing behind.
            files = [stack.enter_context(tempfile.TemporaryFile()) for _ in range(3)]
            self._console, scratch, swap = files
            scratch.truncate(3 << 30)
            swap.truncate(512 << 20)
            # With no journal, the disk's traffic is only what the commands cause.
            options = ["-q", "-m0", "-O", "^has_journal", "-E", "lazy_itable_init,nodiscard"]
            _call(_which("mkfs.ext4"), *options, _path(scratch), pass_fds=[scratch.fileno()])
            self._qemu = subprocess.Popen(
                self._command(_image(), [scratch, swap]),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._console,
                pass_fds=[file.fileno() for file in files],
            )
            stack.enter_context(self._qemu)
            stack.callback(self._qemu.kill)
            self._receive(BOOT_SECONDS)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception):
        self._stack.close()

    def run(self, argv, limit=None, setup="", env=None, timeout=120):
        """Runs argv in a new cgroup, of `limit` bytes and no swap, and gives a Result.

        `setup` is shell text that runs first, outside the cgroup. Both get the cgroup's folder as
        $CGROUP, and `env` over ENVIRONMENT. If `setup` makes the group $CGROUP/command, argv
        starts in that one. Afterwards the cgroup and its processes are gone, and /dev/shm is
        empty. Raises subprocess.TimeoutExpired after `timeout` seconds.
        """
        argv = [str(each) for each in argv]
        env = ENVIRONMENT | {name: str(value) for name, value in (env or {}).items()}
        reply = self._ask("run", timeout, argv=argv, limit=limit, setup=setup, env=env)
        if reply.pop("timed_out"):
            raise subprocess.TimeoutExpired(argv, timeout, reply["stdout"], reply["stderr"])
        return Result(argv, **reply)

    def shell(self, text, timeout=120):
        """Runs text under `sh -e`, outside any limit, and gives its output."""
        return self._ask("shell", timeout, text=text, env=ENVIRONMENT)

    def _ask(self, action, timeout, **arguments):
        if self._qemu.poll() is not None:
            raise GuestError("the guest has stopped")
        request = json.dumps([action, {**arguments, "timeout": timeout}])
        self._qemu.stdin.write(request.encode() + b"\n")
        self._qemu.stdin.flush()
        # The set-up and the command each have the whole timeout.
        return self._receive(2 * timeout + CLEAN_UP_SECONDS)

    def _receive(self, timeout):
        line = b""
        try:
            if select.select([self._qemu.stdout], [], [], timeout)[0]:
                line = self._qemu.stdout.readline()
        finally:
            # A late reply would pass for the answer to the next request.
            if not line.endswith(b"\n"):
                self._qemu.kill()
                self._qemu.wait()
        if not line.endswith(b"\n"):
            console = Path(_path(self._console)).read_text(errors="replace")
            raise GuestError(f"the guest did not answer. Its console ends:\n{console[-4000:]}")
        reply = json.loads(line)
        if "error" in reply:
            raise GuestError(reply["error"])
        return reply["result"]

    def _command(self, image, disks):
        shares = _shares()
        variables = {
            "cgroups": self.version,
            "shares": ":".join(map(str, shares)),
            "python": os.path.realpath(sys.executable),
            "agent": HERE / "agent.py",
        }
        options = [KERNEL_OPTIONS, *(f'{name}="{value}"' for name, value in variables.items())]
        command = [
            *(_which("setpriv"), "--pdeathsig", "KILL", _which("qemu-system-x86_64")),
            *("-accel", "tcg", "-cpu", CPU, "-smp", str(self.cpus), "-m", "1536"),
            *("-machine", MACHINE, "-nodefaults", "-no-user-config", "-no-reboot"),
            *("-nic", "none", "-display", "none"),
            *("-kernel", image / "vmlinux", "-initrd", image / "initramfs"),
            *("-append", " ".join(options), "-serial", "chardev:console"),
            *("-chardev", f"file,id=console,path={_path(self._console)},append=on"),
            *("-chardev", "stdio,id=agent,signal=off", "-device", "virtio-serial-pci"),
            *("-device", "virtserialport,chardev=agent"),
        ]
        for index, disk in enumerate(disks):
            drive = f"id=disk{index},file={_path(disk)},format=raw,if=none,cache=unsafe"
            command += ["-drive", drive, "-device", f"virtio-blk-pci,drive=disk{index}"]
        for index, folder in enumerate(shares):
            name, path = f"share{index}", str(folder).replace(",", ",,")
            share = f"local,id={name},path={path},security_model=none,readonly=on,multidevs=remap"
            device = f"virtio-9p-pci,fsdev={name},mount_tag={name}"
            command += ["-fsdev", share, "-device", device]
        return command


def _which(program):
    return shutil.which(program, path=f"{os.environ.get('PATH', '')}:{SYSTEM_PATH}")


def _call(*argv, **options):
    done = subprocess.run(argv, capture_output=True, **options)
    if done.returncode:
        raise GuestError(f"{argv[0]} failed: {done.stderr.decode(errors='replace')}")
    return done.stdout


def _path(file):
    return f"/proc/self/fd/{file.fileno()}"


def _shares():
    """The host's folders that the guest mounts, none inside another."""
    system = [Path("/", name) for name in ("usr", "etc", "bin", "sbin", "lib", "lib64")]
    folders = {folder for folder in system if folder.is_dir() and not folder.is_symlink()}
    for folder in map(Path, (sys.base_prefix, sys.prefix, CHECKOUT)):
        folders |= {folder, folder.resolve()}
    return sorted(folder for folder in folders if folders.isdisjoint(folder.parents))


def _kernel_package():
    depends = subprocess.run(["apt-cache", "depends", "linux-image-amd64"], capture_output=True)
    found = re.search(r"linux-image-\d\S+", depends.stdout.decode())
    return found and found[0]


def _image_folder():
    recipe = (HERE / "init").read_bytes() + " ".join(MODULES).encode()
    return CACHE / hashlib.sha256(recipe).hexdigest()[:12]


def _image():
    """The folder that has the kernel and the initramfs, which the first caller builds."""
    image = _image_folder()
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(CACHE / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not image.exists():
            with tempfile.TemporaryDirectory(dir=CACHE) as work:
                _build(Path(work)).rename(image)
    return image


def _build(work):
    _call("apt-get", "download", _kernel_package(), cwd=work)
    (package,) = work.glob("*.deb")
    wanted = ["*/vmlinuz-*", *(f"*/{name}.ko*" for name in MODULES)]
    unpack = 'dpkg-deb --fsys-tarfile "$0" | tar --extract --wildcards "$@"'
    _call("sh", "-c", unpack, package, *wanted, cwd=work)
    image, root = work / "image", work / "root"
    image.mkdir()
    (root / "modules").mkdir(parents=True)

    # Left to the guest, decompressing the kernel would take seconds of every boot.
    packed = next(work.rglob("vmlinuz-*")).read_bytes()
    start = packed.index(b"\xfd7zXZ\0\0")
    (image / "vmlinux").write_bytes(lzma.LZMADecompressor().decompress(packed[start:]))

    for index, name in enumerate(MODULES):
        module = next(work.rglob(f"{name}.ko*"))
        with (lzma.open if module.suffix == ".xz" else open)(module, "rb") as file:
            (root / "modules" / f"{index:02}-{name}.ko").write_bytes(file.read())
    shutil.copy(_which("busybox"), root)
    shutil.copy(HERE / "init", root)
    (root / "init").chmod(0o755)
    names = "\n".join(str(path.relative_to(root)) for path in sorted(root.rglob("*")))
    archive = _call(_which("cpio"), "--create", "--format=newc", input=names.encode(), cwd=root)
    (image / "initramfs").write_bytes(archive)
    return image
