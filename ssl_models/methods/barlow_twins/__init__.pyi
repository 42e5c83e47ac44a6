from .build import set_up_barlow_twins as set_up_barlow_twins
from .config import RECIPES as RECIPES
from .config import BarlowTwinsConfig as BarlowTwinsConfig
from .config import BarlowTwinsModelConfig as BarlowTwinsModelConfig
from .loss import barlow_twins_loss as barlow_twins_loss
from .model import BarlowTwins as BarlowTwins
from .monitor import TwinMonitor as TwinMonitor
from .views import TwinViews as TwinViews
