"""What if the images were changed: one suspicion, tested against its control."""

from gradsight.app.analyses.whatif.analysis import WhatIfAnalysis
from gradsight.app.analyses.whatif.record import WhatIf

__all__ = ["WhatIf", "WhatIfAnalysis"]
