"""What other programs leave in a checkpoint's folder."""

# What macOS leaves beside a file, and what Git LFS leaves in its place.
SIDECAR = b"\0\5\x16\7\0\2\0\0Mac OS X        " + bytes(4072)
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"
