"""Prints the number of each signal that it gets, until SIGHUP or SIGQUIT."""

import os
import signal
import sys

if "own-group" in sys.argv:
    os.setpgid(0, 0)
wanted = signal.valid_signals() - {signal.SIGTSTP}
signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
print("ready", "terminal" in sys.argv and os.tcgetpgrp(0) == os.getpgrp(), flush=True)
while (number := signal.sigwait(wanted)) not in (signal.SIGHUP, signal.SIGQUIT):
    print(int(number), flush=True)
sys.exit(7)
