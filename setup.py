"""Puts rocm_boost.pth at the top of site-packages. The metadata is in setup.cfg."""

from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py

PTH = "rocm_boost.pth"


class BuildWithPth(build_py):
    """Adds the .pth to the wheel's root, so that installers record it and later remove it.

    `data_files` would put it where Python never looks, and editable installs skip `package_data`.
    """

    def run(self) -> None:
        super().run()
        if self.editable_mode:
            # An editable wheel is packed from install_lib; build_lib is thrown away.
            root = self.get_finalized_command("install").install_lib
        else:
            root = self.build_lib
        self.mkpath(root)
        self.copy_file(PTH, str(Path(root, PTH)), preserve_mode=False)


setup(cmdclass={"build_py": BuildWithPth})
