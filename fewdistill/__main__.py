import sys

from fewdistill.cli import main

sys.exit(main())
