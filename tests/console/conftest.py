"""`.ci/console` installs what the browser's tests need, and names a folder for their screenshots."""

import os

collect_ignore = [] if os.environ.get("SEGUE_TEST_SCREENSHOTS") else ["test_browser.py"]
