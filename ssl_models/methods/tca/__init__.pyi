from .build import build_video_encoder as build_video_encoder
from .config import RECIPES as RECIPES
from .config import TcaConfig as TcaConfig
from .loading import describe_encoder as describe_encoder
from .model import Tca as Tca
from .monitor import build_monitor as build_monitor
from .pairs.training_data import PairData as PairData
from .pairs.training_data import open_pair_data as open_pair_data
