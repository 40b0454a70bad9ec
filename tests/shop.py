"""A made-up catalogue in WebShop's raw format."""

import json


def product(number, name, **fields):
    plain = {"asin": f"B{number:09}", "name": name, "full_description": "", "small_description": ["Well made."]}
    plain |= {"pricing": "$12.50", "query": "Mugs ", "product_category": "Home › Kitchen › Mugs"}
    return plain | {"customization_options": ""} | fields


def choices(*values):
    return [{"value": value, "image": None} for value in values]


def write_catalogue(folder):
    """Product 0 is a shirt, 1 a lamp, and the others are mugs. All but the lamp have goals."""
    options = {"Size": choices("Large", "X-Large"), "Color": choices(" Red/White", "Navy [new]"), "Fit": None}
    shirt = {"query": "shirts", "product_category": "Clothing › Shirts", "customization_options": options}
    products = [
        product(0, "Linen Summer Shirt", pricing="$21.00 - $28.00", full_description="Machine wash it.", **shirt),
        product(1, "Brass Desk Lamp", pricing="$1,299.00", small_description="Bright.", query="lamps"),
        *(product(number, f"Stoneware Coffee Mug no. {number}", pricing="") for number in range(2, 25)),
    ]
    wanted = {"attributes": ["dishwasher safe"], "instruction": "Find me a mug"}
    notes = {entry["asin"]: wanted | {"instruction_attributes": ["dishwasher safe"]} for entry in products[2:]}
    wanted = {"attributes": ["slim fit"], "instruction": "Find me a shirt"}
    notes["B000000000"] = wanted | {"instruction_attributes": ["fit slim", "machine wash"]}
    skipped = [product(0, "A repeat"), product(0, "No asin", asin="nan"), product(10**10, "A long asin")]
    (folder / "items_shuffle.json").write_text(json.dumps(products + skipped, indent=1))
    (folder / "items_ins_v2.json").write_text(json.dumps(notes))
    return folder / "items_shuffle.json"
