import sys

from validation.bench.cli import main

sys.exit(main())
