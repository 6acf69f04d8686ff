"""The fitting engine: tensors in, tensors out, on any device.

Responses are (unit, stimulus). Everything small has units on its *last* axis, such as
(parameter, unit), so that each step of a tiny linear solve is one vector operation.
"""
