from .build import set_up_distillation as set_up_distillation
from .config import RECIPES as RECIPES
from .config import DistillConfig as DistillConfig
from .model import Student as Student
from .monitor import DistillMonitor as DistillMonitor
from .targets import Targets as Targets
from .teacher_features import TeacherFeatures as TeacherFeatures
