"""Cuts a kernel whose values are whole blocks into loops over register tiles.

``equations`` flattens its jaxpr. ``planner`` turns that into ``statements`` about ``nodes``, the
formulas for one element. ``schedule`` fuses the statements into loop nests, and ``emit`` lowers
those a tile at a time. ``grids`` starts from a ``pallas_call``, and ``cuts`` from a plain function.
"""
