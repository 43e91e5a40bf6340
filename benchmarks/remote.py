"""A pack behind S3's protocol, with 30 ms added to each request, beside WebDataset."""

import io
import multiprocessing
import os
import time
import urllib.parse
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import harness
from harness import WORK, alternate, isolated, rate, report_ratio
from images import BATCH, prepared, steps

import forebay as fb

DELAY = 0.03


class Bucket(BaseHTTPRequestHandler):
    """Just reading and listing, as cheaply as can be, since it shares the loader's two cores."""

    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def reply(self, status, length):
        time.sleep(DELAY)
        self.send_response(status)
        self.send_header("Content-Length", str(length))
        self.end_headers()

    def do_HEAD(self):
        path = WORK / self.path.partition("/bucket/")[2]
        self.reply(*((200, path.stat().st_size) if path.is_file() else (404, 0)))

    def do_GET(self):
        if prefix := urllib.parse.parse_qs(self.path.partition("?")[2]).get("prefix"):
            items = "".join(
                f"<Contents><Key>{path.relative_to(WORK)}</Key><Size>{path.stat().st_size}</Size></Contents>"
                for path in WORK.glob(f"{prefix[0]}*")
            )
            count = items.count("<Key>")
            body = f"<ListBucketResult><KeyCount>{count}</KeyCount>{items}</ListBucketResult>"
            self.reply(200, len(body))
            self.wfile.write(body.encode())
            return
        with (WORK / self.path.partition("/bucket/")[2]).open("rb") as file:
            whole = f"bytes=0-{os.fstat(file.fileno()).st_size - 1}"
            first, last = map(int, self.headers.get("Range", whole)[6:].split("-"))
            self.reply(206 if "Range" in self.headers else 200, last + 1 - first)
            self.connection.sendfile(file, first, last + 1 - first)


def storage_options(endpoint):
    return {"endpoint_url": endpoint, "key": "dummy", "secret": "dummy"}


def ours(name, endpoint):
    options = storage_options(endpoint)
    data = fb.open(f"s3://bucket/{name}", storage_options=options) if endpoint else WORK / name
    loader = fb.Loader(
        data, BATCH, shuffle="blocks", workers=2, transform=steps(fb.transforms, "train")
    )
    return rate(lambda: (len(y) for _, y in loader), 6)


def webdataset_rate(name, endpoint):
    import torch
    import webdataset
    from PIL import Image
    from torchvision import transforms

    transform = transforms.Compose([*steps(transforms, "train"), transforms.PILToTensor()])
    urls = [f"{endpoint}/bucket/{name}/{path.name}" for path in (WORK / name).glob("*.tar")]
    data = webdataset.WebDataset(urls, shardshuffle=len(urls)).shuffle(200)
    data = data.map(lambda sample: transform(Image.open(io.BytesIO(sample["jpg"])).convert("RGB")))
    loader = torch.utils.data.DataLoader(data, BATCH, num_workers=2, persistent_workers=True)
    return rate(lambda: map(len, loader))


def serve():
    """Start the bucket, which holds the benchmarks' folder, and return its endpoint."""
    os.environ |= {
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_DEFAULT_REGION": "us-east-1",
        "no_proxy": "127.0.0.1",
    }
    server = ThreadingHTTPServer(("127.0.0.1", 0), Bucket)
    server.socket.listen(128)
    multiprocessing.get_context("fork").Process(target=server.serve_forever, daemon=True).start()
    return f"http://127.0.0.1:{server.server_port}"


def latency():
    name, endpoint = prepared("photos")[1].name, serve()
    runs = {
        "remote": partial(isolated, ours, name, endpoint),
        "local": partial(isolated, ours, name, None),
        "peer": partial(isolated, webdataset_rate, name, endpoint),
    }
    rates = alternate(runs, 3)
    report_ratio("30 ms a request: over local", rates["remote"], rates["local"], least=0.8)
    report_ratio("30 ms a request: over WebDataset", rates["remote"], rates["peer"])


if __name__ == "__main__":
    harness.main(latency)
