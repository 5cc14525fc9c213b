"""Parts of the NPU on their own, with ports that suit another design."""

from twinmac.rtl.standalone.array import ArrayConfig, BareArray
from twinmac.rtl.standalone.engine import AxiStreamEngine
from twinmac.rtl.standalone.post_process import AxiStreamPostProcess
from twinmac.rtl.standalone.sfu import AxiStreamSfu

__all__ = ["ArrayConfig", "AxiStreamEngine", "AxiStreamPostProcess", "AxiStreamSfu", "BareArray"]
