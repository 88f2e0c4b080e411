"""Python runs this as each of the tests' interpreters starts, since conftest.py puts its folder on PYTHONPATH.

Importing torch and fastai sets off nine full garbage collections, which find next to nothing and take a fifth of the
time. Young objects are collected as always.
"""

import gc

gc.set_threshold(*gc.get_threshold()[:2], 1000)
