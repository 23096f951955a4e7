"""relocate_openssl.py WHEEL PREFIX: makes the wheel's OpenSSL look in /usr/lib, not in PREFIX.

conda writes the environment's path into libcrypto. On every host, it would then take its settings,
modules and trusted certificates from whoever owns the folder with that name.
"""

import re
import sys
from pathlib import Path

from auditwheel.wheeltools import InWheel


def relocated(library: bytes, prefix: bytes) -> bytes:
    """Each C string keeps its place, so it is padded."""

    def shorten(string: re.Match[bytes]) -> bytes:
        return string[0].replace(prefix, b"/usr/lib").ljust(len(string[0]), b"\0")

    return re.sub(re.escape(prefix) + rb"[^\0]*", shorten, library)


def main() -> None:
    wheel = Path(sys.argv[1]).resolve()
    with InWheel(wheel, wheel) as folder:
        (library,) = folder.glob("shardwire.libs/libcrypto*")
        library.write_bytes(relocated(library.read_bytes(), sys.argv[2].encode()))


if __name__ == "__main__":
    main()
