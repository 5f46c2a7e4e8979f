"""What checking each compiled call against a reference showed, and the cure of a symptom."""

from cinnbisect.agent.common.watch import CureRequest as CureRequest
from cinnbisect.agent.common.watch import CureTrial as CureTrial
from cinnbisect.agent.common.watch import CureTrials as CureTrials
from cinnbisect.agent.common.watch import CurvePoint as CurvePoint
from cinnbisect.agent.common.watch import Link as Link
from cinnbisect.agent.common.watch import Overwrite as Overwrite
from cinnbisect.agent.common.watch import Replacement as Replacement
from cinnbisect.agent.common.watch import Symptom as Symptom
from cinnbisect.agent.common.watch import Watch as Watch
