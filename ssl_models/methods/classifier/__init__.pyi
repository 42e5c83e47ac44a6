from .build import classifier_schedule as classifier_schedule
from .build import classifier_views as classifier_views
from .build import set_up_classifier as set_up_classifier
from .config import RECIPES as RECIPES
from .config import ClassifierConfig as ClassifierConfig
from .model import LearningClassifier as LearningClassifier
from .monitor import ClassifierMonitor as ClassifierMonitor
