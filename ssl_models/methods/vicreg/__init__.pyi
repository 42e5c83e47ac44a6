from .build import set_up_vicreg as set_up_vicreg
from .config import RECIPES as RECIPES
from .config import VicregConfig as VicregConfig
from .config import VicregModelConfig as VicregModelConfig
from .loss import vicreg_loss as vicreg_loss
from .model import Vicreg as Vicreg
