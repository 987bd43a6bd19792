"""A visitor to the console that runs no script."""

import csv
import html
import io
import re

import httpx2

from twogear import tls


class Browser(httpx2.Client):
    def __init__(self, url, key=None):
        super().__init__(base_url=url, trust_env=False, timeout=60, verify=tls.trusted())
        if key:
            assert self.post("/sign-in", data={"key": key}).status_code == 303
            self.read_token()

    def read_token(self):
        self.csrf = re.search(r'name="csrf" value="(\w+)"', self.get("/").text)[1]

    def submit(self, path, **form):
        return self.post(path, data={"csrf": self.csrf} | form)

    def signed_in(self):
        return self.get("/jobs").status_code == 200

    def listed(self, path="/jobs", **query):
        page = self.get(path, params=query or None).text
        older = re.search(r'rel="next" href="([^"]+)"', page)
        return re.findall(r'data-row="([^"]+)"', page), older and html.unescape(older[1])

    def table(self, path):
        return list(csv.DictReader(io.StringIO(self.get(path).content.decode("utf-8-sig"), newline="")))
