"""`make gpu-report`: tests and training speeds on one GPU, in one file. See docs/install.md.

Each part is a process of its own (`jobs`) that tells what it found through a file of findings, so the report
outlives any of them. `parts` defines them, `schedule` fits them into the time, and `page` writes them up.
"""
