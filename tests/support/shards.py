"""The same images as shards in each format that is streamed, and a server for them on loopback."""

import io
import tarfile
import threading
from contextlib import contextmanager
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import datasets
import numpy as np


def write_shards(folder, contents, sizes, kind):
    folder.mkdir(parents=True, exist_ok=True)
    for number, rows in enumerate(np.split(np.arange(len(contents)), np.cumsum(sizes)[:-1])):
        if kind == "parquet":
            table = datasets.Dataset.from_dict({"image": [contents[row] for row in rows], "label": rows % 2})
            table.to_parquet(folder / f"{number}.parquet", batch_size=7)
            continue
        with tarfile.open(folder / f"{number}.tar", "w") as tar:
            for row in rows:
                for suffix, content in (("png", contents[row]), ("cls", b"%d" % (row % 2))):
                    info = tarfile.TarInfo(f"{row:04}.{suffix}")
                    info.size = len(content)
                    tar.addfile(info, io.BytesIO(content))
    return folder


@contextmanager
def serving(folder):
    """Yield the folder's URL. Like object storage, the server answers for a range of a file's bytes."""

    class Handler(SimpleHTTPRequestHandler):
        def __init__(self, *arguments):
            super().__init__(*arguments, directory=folder)

        def do_GET(self):
            if "Range" not in self.headers:
                return super().do_GET()
            content = (folder / self.path.lstrip("/")).read_bytes()
            first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            part = content[first : last + 1]
            self.send_response(206)
            self.send_header("Content-Range", f"bytes {first}-{first + len(part) - 1}/{len(content)}")
            self.send_header("Content-Length", len(part))
            self.end_headers()
            return self.wfile.write(part)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
