"""`redis.exceptions`, and Verdis's own."""

from redis.exceptions import *

from ._errors import *
