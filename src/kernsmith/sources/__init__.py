"""Get a project's files from a folder, an archive, a repository or an index, as a private copy.

Each kind of source is a subclass of `base.Source`: `folder`, `archive`, `repository` and
`requirement`. The last three download or unpack, and then leave the copying to `folder`.

To add a kind, write such a subclass, and have `naming.parse` return it for the text that names it.
Add that form to `naming.FORMS` and, if it has no `://`, to `naming.project_key`, which chooses the work
folder. `kernsmith wheel SOURCE` and `Build.wheel` then take it. These don't:

- `Build.fetch`, which takes any URL but an archive's for a git repository. See builds/fetching.py.
- `kernsmith install`, and `kernsmith wheel` with several sources or -r. There uv fetches each source
  and hands over a folder, so only uv's own kinds work.
"""
