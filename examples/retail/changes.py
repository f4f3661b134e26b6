"""The seven changes that the shop allows. Each runs in one transaction, which a `ToolError` rolls back."""

from collections import Counter
from typing import Literal

from waypost import ToolError

from .shop import Books, Record

ITEMS_MODIFIED = "pending (item modified)"


def cancel_pending_order(
    books: Books, order_id: str, reason: Literal["no longer needed", "ordered by mistake"]
) -> Record:
    """Cancel a pending order and refund it: at once to a gift card, otherwise in 5 to 7 business days."""
    order = _order(books, order_id, "pending")
    for method_id, amount in _paid(order).items():
        _charge(books, order, method_id, -amount)
    return books.put("orders", order | {"status": "cancelled", "cancel_reason": reason})


def modify_pending_order_address(
    books: Books, order_id: str, address1: str, address2: str, city: str, state: str, country: str, zip: str
) -> Record:
    """Change where a pending order is shipped. State and country are like 'TX', 'USA'."""
    order = _order(books, order_id, "pending", ITEMS_MODIFIED)
    return books.put("orders", order | {"address": _address(address1, address2, city, state, country, zip)})


def modify_pending_order_payment(books: Books, order_id: str, payment_method_id: str) -> Record:
    """Charge a pending order to another of the customer's payment methods, and refund the earlier one."""
    order = _order(books, order_id, "pending")
    paid = _paid(order)
    if payment_method_id in paid:
        raise ToolError(f"Order {order_id} is already paid with {payment_method_id}. Choose another method.")
    _charge(books, order, payment_method_id, sum(paid.values()))
    for method_id, amount in paid.items():
        _charge(books, order, method_id, -amount)
    return books.put("orders", order)


def modify_pending_order_items(
    books: Books, order_id: str, item_ids: list[str], new_item_ids: list[str], payment_method_id: str
) -> Record:
    """Swap items of a pending order for other variants of the same products, once per order.

    The two lists pair up by position. The payment method pays or receives the difference in price.
    """
    order = _order(books, order_id, "pending")
    swaps = _swaps(books, order, item_ids, new_item_ids)
    if any(item["item_id"] == variant["item_id"] for item, variant in swaps):
        raise ToolError("An item cannot be swapped for itself. List only the items that change.")
    _charge(books, order, payment_method_id, _difference(swaps))
    for item, variant in swaps:
        item |= {name: variant[name] for name in ("item_id", "price", "options")}
    return books.put("orders", order | {"status": ITEMS_MODIFIED})


def exchange_delivered_order_items(
    books: Books, order_id: str, item_ids: list[str], new_item_ids: list[str], payment_method_id: str
) -> Record:
    """Request an exchange of delivered items for variants of the same products.

    An order gets one exchange or one return. The two lists pair up by position. The payment method will pay
    or receive the difference in price.
    """
    order = _order(books, order_id, "delivered")
    difference = _difference(_swaps(books, order, item_ids, new_item_ids))
    _method(books.get("users", order["user_id"]), payment_method_id, covering=difference)
    order |= {
        "status": "exchange requested",
        "exchange_items": sorted(item_ids),
        "exchange_new_items": sorted(new_item_ids),
        "exchange_payment_method_id": payment_method_id,
        "exchange_price_difference": difference,
    }
    return books.put("orders", order)


def return_delivered_order_items(books: Books, order_id: str, item_ids: list[str], payment_method_id: str) -> Record:
    """Request a return of delivered items, refunded to the method that paid or to a gift card.

    An order gets one exchange or one return.
    """
    order = _order(books, order_id, "delivered")
    _items(order, item_ids)
    method = _method(books.get("users", order["user_id"]), payment_method_id)
    if method["source"] != "gift_card" and payment_method_id not in _paid(order):
        raise ToolError("A refund goes to the method that paid for the order, or to a gift card.")
    order |= {
        "status": "return requested",
        "return_items": sorted(item_ids),
        "return_payment_method_id": payment_method_id,
    }
    return books.put("orders", order)


def modify_user_address(
    books: Books, user_id: str, address1: str, address2: str, city: str, state: str, country: str, zip: str
) -> Record:
    """Change a customer's default address, not their orders'. State and country are like 'TX', 'USA'."""
    user = books.get("users", user_id)
    return books.put("users", user | {"address": _address(address1, address2, city, state, country, zip)})


CHANGES = (
    cancel_pending_order,
    modify_pending_order_address,
    modify_pending_order_payment,
    modify_pending_order_items,
    exchange_delivered_order_items,
    return_delivered_order_items,
    modify_user_address,
)


def _order(books: Books, order_id: str, *statuses: str) -> Record:
    order = books.get("orders", order_id)
    if order["status"] not in statuses:
        raise ToolError(f"Order {order_id} is '{order['status']}', and this needs it to be '{statuses[0]}'.")
    return order


def _address(address1: str, address2: str, city: str, state: str, country: str, zip: str) -> Record:
    if not all(part.strip() for part in (address1, city, country)):
        raise ToolError("An address needs a street, a city and a country.")
    lines = {"address1": address1, "address2": address2}
    return lines | {"city": city, "country": country, "state": state, "zip": zip}


def _items(order: Record, item_ids: list[str]) -> list[Record]:
    """A line of the order for each id. An id that is listed twice needs two lines."""
    if not item_ids:
        raise ToolError("Name at least one item.")
    if lacking := Counter(item_ids) - Counter(item["item_id"] for item in order["items"]):
        raise ToolError(f"Order {order['order_id']} does not hold (that many of) {', '.join(lacking)}.")
    left = list(order["items"])
    return [left.pop([item["item_id"] for item in left].index(item_id)) for item_id in item_ids]


def _swaps(books: Books, order: Record, item_ids: list[str], new_ids: list[str]) -> list[tuple[Record, Record]]:
    if len(item_ids) != len(new_ids):
        raise ToolError("Each item needs exactly one new item. Items cannot be added or removed.")
    swaps = []
    for item, new_id in zip(_items(order, item_ids), new_ids, strict=True):
        variant = books.get("products", item["product_id"])["variants"].get(new_id)
        if variant is None or not variant["available"]:
            raise ToolError(f"Item {new_id} is not an available variant of {item['name']}.")
        swaps.append((item, variant))
    return swaps


def _difference(swaps: list[tuple[Record, Record]]) -> float:
    return _cents(sum(variant["price"] - item["price"] for item, variant in swaps))


def _cents(amount: float) -> float:
    return round(amount, 2) + 0.0  # Adding zero turns -0.0 into 0.0.


def _paid(order: Record) -> dict[str, float]:
    """What each method has paid and not got back."""
    net: dict[str, float] = {}
    for entry in order["payment_history"]:
        signed = entry["amount"] if entry["transaction_type"] == "payment" else -entry["amount"]
        net[entry["payment_method_id"]] = _cents(net.get(entry["payment_method_id"], 0) + signed)
    return {method_id: amount for method_id, amount in net.items() if amount > 0}


def _method(user: Record, method_id: str, covering: float = 0) -> Record:
    method: Record | None = user["payment_methods"].get(method_id)
    if method is None:
        raise ToolError(f"The customer has no payment method {method_id!r}.")
    if method["source"] == "gift_card" and method["balance"] < covering:
        raise ToolError(f"The gift card holds {method['balance']:.2f}, and this needs {covering:.2f}.")
    return method


def _charge(books: Books, order: Record, method_id: str, amount: float) -> None:
    """A negative amount is a refund."""
    user, amount = books.get("users", order["user_id"]), _cents(amount)
    method = _method(user, method_id, covering=amount)
    if method["source"] == "gift_card":
        method["balance"] = _cents(method["balance"] - amount)
        books.put("users", user)
    kind = "payment" if amount > 0 else "refund"
    order["payment_history"].append({"transaction_type": kind, "amount": abs(amount), "payment_method_id": method_id})
