"""Builds and runs images with buildah, as root, with no container engine and no registry."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

# These only choose the certificates that pip, uv, curl and Hugging Face's client trust.
TRUST = ("SSL_CERT_FILE", "PIP_CERT", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")
SYSTEM_BUNDLE = "/etc/ssl/certs/ca-certificates.crt"
LOCAL_CERTIFICATES = Path("usr/local/share/ca-certificates")


class Buildah:
    """Keeps all its storage in `directory`. A container shares the host's network and processes."""

    def __init__(self, directory):
        self.directory = directory
        self._program = ["buildah", "--storage-driver=vfs"]
        self._program += [f"--root={directory}/storage", f"--runroot={directory}/state"]
        self._environment = os.environ | {"BUILDAH_ISOLATION": "chroot", "TMPDIR": str(directory)}

    def start(self, *arguments, **options):
        command = [*self._program, *map(str, arguments)]
        return subprocess.Popen(command, env=self._environment, text=True, **options)

    def __call__(self, *arguments):
        with self.start(*arguments, stdout=subprocess.PIPE) as process:
            output = process.communicate()[0]
        assert process.returncode == 0, f"buildah {arguments[0]}:\n{output[-6000:]}"
        return output.strip()

    def debian(self, suite):
        """Returns a base image of Debian's `suite`, which trusts and fetches as the host does."""
        container = self("from", "scratch")
        root = Path(self("mount", container))
        # Recent suites share sid's script, and debootstrap knows none that is newer than itself.
        bootstrap = ["debootstrap", "--variant=minbase", suite, root, "", "sid"]
        subprocess.run(bootstrap, check=True, stdout=subprocess.DEVNULL)
        shutil.copytree("/" / LOCAL_CERTIFICATES, root / LOCAL_CERTIFICATES, dirs_exist_ok=True)
        settings = subprocess.check_output(["apt-config", "dump", "--no-empty"], text=True)
        kept = re.findall(r"^Acquire::(?:Check-|https?::Proxy).*\n", settings, re.M)
        (root / "etc/apt/apt.conf.d/99host").write_text("".join(kept))
        trusted = (f"--env={name}={SYSTEM_BUNDLE}" for name in TRUST if name in os.environ)
        path = "--env=PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
        self("config", path, *trusted, container)
        self("commit", "--quiet", "--rm", container, image := f"localhost/debian:{suite}")
        return image

    def build(self, context, target, *options):
        """Returns the image of a target of the Dockerfile in `context`/docker."""
        image = f"localhost/vllm-arc:{target}"
        # Only Docker's format has a place for the health check.
        fixed = "--pull-never", "--format=docker", f"--file={context}/docker/Dockerfile"
        with self.start(
            "build", *fixed, f"--target={target}", f"--tag={image}", *options, context
        ) as build:
            assert build.wait() == 0
        return image

    def settings(self, image):
        return json.loads(self("inspect", "--type=image", image))["Docker"]["config"]
