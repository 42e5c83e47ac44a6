from .build import set_up_dinov2 as set_up_dinov2
from .config import RECIPES as RECIPES
from .config import Dinov2Config as Dinov2Config
from .model import Dinov2 as Dinov2
from .optimizer import dinov2_optimizer as dinov2_optimizer
from .optimizer import dinov2_schedule as dinov2_schedule
from .views import MaskedViews as MaskedViews
