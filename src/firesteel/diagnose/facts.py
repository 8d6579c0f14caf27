"""The versions, system and GPU that a log gives away."""

import re
from itertools import islice

from firesteel.diagnose.terminal import without_codes

_GAP = r"[\"']?(?: version)?[ :=-]{1,4}[\"'v]?"
_RELEASE = r"(\d\.\d+\.\d+(?:[.a-z]+\d+)?(?:\+\w+)?)"

# For each fact, the most trustworthy form comes first.
_FORMS = {
    "torch": (
        rf"(?i)\b(?:py)?torch(?:\.__version__)?{_GAP}{_RELEASE}",
        r"(?i)\b(?:py)?torch(?: version)?(?:: ?|==)(\d\.\d+)",
    ),
    "triton": (rf"(?i)\btriton(?:-windows)?{_GAP}{_RELEASE}",),
    "python": (r"(?i)[\\/]python(3\.\d\d?)t?[\\/]", rf"(?i)\bpython{_GAP}(3\.\d+(?:\.\d+)?)"),
    "system": (r"(?i)\b(?:OS|system|platform) ?: ?(Window|Linux|Ubuntu|macOS|Darwin)",),
    "cuda": (
        r"(?i)\bcuda(?: runtime)? version ?: ?(\d+\.\d+)",
        r"CUDA used to build PyTorch: (\d+\.\d+)",
    ),
    "gpu": (
        r"\b((?:NVIDIA|Tesla|AMD) (?:GeForce |Radeon |Instinct )?(?:[RG]TX? ?|RX )?"
        r"[A-Z]{0,2}\d{1,4}[\w-]*(?: Ti)?)",
        r"(?i)\bgpu ?: ?((?:[rg]tx ?)?[a-z]?\d{2,4}\w*)",
    ),
    "gpu_arch": (r"\b(sm_\d{2,3})'", r"(?:'cc': |\bcc=)(\d{2,3})\b"),
    "compiler": (
        r"\b((?:gcc|clang)-\d+\.\d+\.\d+)[^/\s]{0,60}/bin/",
        r"\b(GCC version: \S+(?: [^)\n]{1,60}\) [\d.]+)?)",
    ),
}
_WORDS = (
    *("torch", "triton", "python", "os:", "system", "platform", "cuda"),
    *("gpu", "nvidia", "tesla", "amd ", "sm_", "gcc", "clang"),
)
_MOST_LINES = 600
_SYSTEMS = {"window": "Windows", "ubuntu": "Linux", "linux": "Linux"}
_SYSTEM_BY_PATH = {
    "Windows": r"\b[A-Za-z]:(\\+|/)\w|\\site-packages\\|WinError",
    "macOS": r"[\"' ]/Users/|/opt/homebrew/|/Library/Frameworks/|/var/folders/",
    "Linux": r"/(?:home|usr|opt|root|tmp|mnt|workspace)/|linux-gnu",
}


def facts_in(log: str, paths: str) -> dict[str, str]:
    """Frames are most of a log and all tell the same, so only the first failure's `paths` count."""
    telling = (line[:2000] for line in log.splitlines() if _may_tell(line))
    text = without_codes("\n".join([*islice(dict.fromkeys(telling), _MOST_LINES), paths]))
    facts = {}
    for name, forms in _FORMS.items():
        for form in forms:
            if found := re.search(form, text):
                facts[name] = found[1]
                break
    if "gpu_arch" in facts:
        facts["gpu_arch"] = "sm_" + facts["gpu_arch"].removeprefix("sm_")
    if "system" in facts:
        facts["system"] = _SYSTEMS.get(facts["system"].lower(), "macOS")
    # Paths know best: under WSL, a user's "Windows" runs Linux's torch.
    for system, sign in _SYSTEM_BY_PATH.items():
        if re.search(sign, text):
            facts["system"] = system
            break
    return facts


def _may_tell(line: str) -> bool:
    return 'File "' not in line and any(map(line.lower().__contains__, _WORDS))
