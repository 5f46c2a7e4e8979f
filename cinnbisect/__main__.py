import sys

from cinnbisect.cli.main import main

sys.exit(main())
