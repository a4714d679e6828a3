"""Start processes on this machine or over ssh, pass signals on to them, and learn how they ended.

    `run`, a sweep, `tune`, the GPU report ─▶ Node ─▶ [agent (torchrun)] ─▶ supervisor ─▶ rank
      └─ ssh ─▶ remote ─▶ Node ─▶ ...

Commands and environments travel over private sockets, so no shell reads them and no message prints them.
Each link stops what it started once the link before it hangs up, so even a SIGKILL leaves no orphans.
"""
