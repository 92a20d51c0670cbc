"""The small text files that Git LFS leaves in place of files that were never fetched."""

POINTER_START = b"version https://git-lfs.github.com/spec/"
POINTER_REASON = "it is only a Git LFS pointer; run `git lfs pull` in the clone to fetch the file"
