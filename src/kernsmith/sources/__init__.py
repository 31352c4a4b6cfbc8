"""Get a project's files from a folder, an archive, a repository or an index, as a private copy.

Each kind of source is a subclass of `base.Source`: `folder`, `archive`, `repository` and
`requirement`. The last three download or unpack, and then leave the copying to `folder`.

To add a kind, write such a subclass, and have `naming.parse` return it for the text that names it.
`kernsmith wheel SOURCE` and `Build.wheel` then take it. Two callers don't go through `naming.parse`
for everything: builds/fetching.py, since `Build.fetch` takes any URL but an archive's for a git
repository; and `kernsmith install`, where uv fetches each source and hands over a folder.
"""
