"""Which files are videos."""

VIDEO_SUFFIXES = (
    "mp4",
    "m4v",
    "mov",
    "mkv",
    "webm",
    "avi",
    "flv",
    "wmv",
    "mpg",
    "mpeg",
    "ts",
    "mts",
    "m2ts",
    "3gp",
    "ogv",
)
CONTAINERS = "mov,matroska,avi,flv,asf,mpeg,mpegts,mpegvideo,ogg,gif,h264,hevc,m4v"
"""A file's content decides its format, and only among these: FFmpeg's playlists would open other files and hosts."""
