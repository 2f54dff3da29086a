"""The operators in TE: decode rules, index maps, scales and epilogues."""

from ..runtime.process_state import import_without_hooks

import_without_hooks("tvm")
