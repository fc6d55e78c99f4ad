"""One file per op: ATen's signatures and semantics, and when to leave a call to stock.

Each kernel looks its call up by the signatures of its arguments. The look-up gives a prepared
`Call`, or the reason to fall back. Stock then raises its own errors, whose texts vary by version.
"""
