import sys

from pla.cli.main import main

sys.exit(main())
