"""Finds the parts of a page that has a list."""


def rows(page):
    return page.locator("tbody tr:not(.variants tr)")


def choice(page, name):
    return page.get_by_role("combobox", name=name)
