#!/bin/sh
# Runs a compile command, and fails if ptxas spilled registers or serialised wgmma. ptxas reports
# the latter as mere information. ccache replays these messages, so a cached compile fails too.
log=$("$@" 2>&1)
status=$?
[ -z "$log" ] || printf '%s\n' "$log" >&2
if printf '%s' "$log" | grep -qE 'Registers are spilled|Potential Performance Loss|\(C75[0-9]{2}\)'; then
  echo "error: a kernel spills registers or serialises wgmma (FOVEAL_STRICT is on)" >&2
  exit 1
fi
exit $status
