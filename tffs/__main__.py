import sys

from tffs.cli import main

sys.exit(main())
