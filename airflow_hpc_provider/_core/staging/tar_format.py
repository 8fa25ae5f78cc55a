"""Writes tar's headers. tarfile cannot be read from as it writes, and its headers take ten times as long to make."""

BLOCK = 512
END = bytes(2 * BLOCK)
FILE, FOLDER = b"0", b"5"
_LARGEST = 8**11 - 1
_OF_THE_REST = sum(b"        ustar00")


def header(path: str, size: int, mode: int, mtime_ns: int = 0, kind: bytes = FILE, label: str = "") -> bytes:
    """With a ``label``, it begins with that, which tar ignores, and has the time's fraction too."""
    name = path.encode(errors="surrogateescape")
    records = _record(b"mtime", seconds(mtime_ns).encode()) if label else b""
    if len(name) > 100:
        records += _record(b"path", name)
    if size > _LARGEST:
        records += _record(b"size", b"%d" % size)
    block = _block(name[:100], min(size, _LARGEST), mode, min(max(mtime_ns, 0) // 10**9, _LARGEST), kind)
    if not records:
        return block
    return _block(label.encode() or b"pax", len(records), 0o644, 0, b"x") + records + padding(len(records)) + block


def length(path: str, size: int) -> int:
    """Of a member whose header has a label."""
    records = BLOCK if len(path) < 100 else len(header(path, size, 0, label="pax")) - 2 * BLOCK
    return 2 * BLOCK + records + size + -size % BLOCK


def padding(size: int) -> bytes:
    return bytes(-size % BLOCK)


def seconds(nanoseconds: int) -> str:
    """Always of one length, so that a time cannot change the size of a header."""
    return "{:011}.{:09}".format(*divmod(max(nanoseconds, 0), 10**9))


def _record(key: bytes, value: bytes) -> bytes:
    """It begins with its own length."""
    rest = b" %b=%b\n" % (key, value)
    return b"%d%b" % (len(rest) + len(str(len(rest) + len(str(len(rest))))), rest)


def _block(name: bytes, size: int, mode: int, mtime: int, kind: bytes) -> bytes:
    numbers = b"%07o\x000000000\x000000000\x00%011o\x00%011o\x00" % (mode, size, mtime)
    checksum = sum(name) + sum(numbers) + kind[0] + _OF_THE_REST
    fields = b"%b%b%06o\x00 %b" % (name.ljust(100, b"\0"), numbers, checksum, kind)
    return (fields.ljust(257, b"\0") + b"ustar\x0000").ljust(BLOCK, b"\0")
