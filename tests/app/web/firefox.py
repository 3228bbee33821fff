"""Firefox, through Selenium: Playwright drives only its own build of it, not the system's."""

import contextlib
import tempfile
from pathlib import Path

from selenium import webdriver
from selenium.common.exceptions import NoSuchElementException, StaleElementReferenceException
from selenium.webdriver.common.by import By
from selenium.webdriver.support.wait import WebDriverWait

from .driving import PATIENCE


class Firefox:
    """Each lookup waits, as Playwright's do. `driver` is Selenium's, for all the rest."""

    def __init__(self, driver, home, downloads):
        self.driver, self.home, self.downloads, self.faults = driver, home, downloads, []
        driver.script.add_javascript_error_handler(lambda entry: self.faults.append(entry.text))
        driver.script.add_console_message_handler(
            lambda entry: entry.level == "error" and self.faults.append(entry.text)
        )

    def open(self, address=""):
        self.driver.get("about:blank")
        self.driver.get(self.home + address)

    def resize(self, size):
        """The viewport, since the window cannot be made as narrow as a phone."""
        context = self.driver.current_window_handle
        self.driver.browsing_context.set_viewport(context=context, viewport=size)

    def until(self, condition):
        passing = (NoSuchElementException, StaleElementReferenceException)
        return WebDriverWait(self.driver, PATIENCE / 1000, 0.05, passing).until(
            lambda _: condition()
        )

    def all(self, selector):
        return self.driver.find_elements(By.CSS_SELECTOR, selector)

    def find(self, selector):
        return self.until(lambda: self.driver.find_element(By.CSS_SELECTOR, selector))

    def texts(self, selector):
        return [each.get_property("textContent") for each in self.all(selector)]

    def click(self, name):
        """Clicks the button or link with this accessible name, which has no quotation mark."""
        named = f'normalize-space() = "{name}" or @aria-label = "{name}" or img/@alt = "{name}"'
        path = f"//*[self::button or self::a or self::summary or self::label][{named}]"
        self.until(lambda: self.centred(self.driver.find_element(By.XPATH, path)).click() or True)

    def centred(self, element):
        """Selenium would leave it under a bar that sticks to the window's edge."""
        self.driver.execute_script("arguments[0].scrollIntoView({ block: 'center' })", element)
        return element


@contextlib.contextmanager
def started(firefox, geckodriver, home):
    options = webdriver.FirefoxOptions()
    options.binary_location, options.enable_bidi = firefox, True
    options.add_argument("--headless")
    with tempfile.TemporaryDirectory() as downloads:
        options.set_preference("browser.download.folderList", 2)  # The folder that is named next.
        options.set_preference("browser.download.dir", downloads)
        with webdriver.Firefox(options, webdriver.FirefoxService(geckodriver)) as driver:
            yield Firefox(driver, home, Path(downloads))
