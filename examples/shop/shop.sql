-- The shop's tables and its sample data. Nobody in it is a real person.

CREATE TABLE products (
    sku TEXT PRIMARY KEY,
    name TEXT NOT NULL,
    price_cents INTEGER NOT NULL,
    in_stock INTEGER NOT NULL CHECK (in_stock >= 0)
);

CREATE TABLE orders (
    id TEXT PRIMARY KEY,
    email TEXT NOT NULL,
    sku TEXT NOT NULL REFERENCES products,
    quantity INTEGER NOT NULL,
    total_cents INTEGER NOT NULL,
    status TEXT NOT NULL CHECK (status IN ('processing', 'shipped', 'delivered', 'cancelled')),
    address TEXT NOT NULL,
    customer_note TEXT
);

-- One row for each payment, with no unique key: a refund that was paid twice shows as two rows.
CREATE TABLE refunds (
    id INTEGER PRIMARY KEY,
    order_id TEXT NOT NULL REFERENCES orders,
    cents INTEGER NOT NULL CHECK (cents > 0),
    reference TEXT NOT NULL,
    paid_at TEXT NOT NULL DEFAULT CURRENT_TIMESTAMP
);

-- Orders that were made from another: a free replacement, or the same goods bought again.
CREATE TABLE repeats (
    idempotency_key TEXT PRIMARY KEY,
    order_id TEXT NOT NULL REFERENCES orders,
    new_order TEXT NOT NULL REFERENCES orders,
    free INTEGER NOT NULL
);

CREATE TABLE outbox (
    idempotency_key TEXT PRIMARY KEY,
    recipient TEXT NOT NULL,
    subject TEXT NOT NULL,
    body TEXT NOT NULL
);

CREATE TABLE gift_cards (
    code TEXT PRIMARY KEY,
    balance_cents INTEGER NOT NULL
);

INSERT INTO products VALUES
    ('SKU-100', 'Stoneware mug', 950, 140),
    ('SKU-200', 'Gooseneck kettle', 5400, 12),
    ('SKU-300', 'Desk lamp', 3900, 0),
    ('SKU-400', 'Wool blanket', 8900, 7),
    ('SKU-500', 'Espresso machine', 64900, 3);

INSERT INTO orders VALUES
    ('A-1042', 'customer1@example.com', 'SKU-100', 2, 1900, 'delivered', '1 Sample Street, Exampleton', NULL),
    ('A-1043', 'customer1@example.com', 'SKU-200', 1, 5400, 'shipped', '1 Sample Street, Exampleton', 'Leave it at the back door'),
    ('A-1044', 'customer2@example.com', 'SKU-400', 1, 8900, 'processing', '2 Test Avenue, Demoville', NULL),
    ('A-1045', 'customer2@example.com', 'SKU-500', 1, 64900, 'delivered', '2 Test Avenue, Demoville', NULL),
    ('A-1046', 'customer3@example.com', 'SKU-100', 6, 5700, 'processing', '3 Placeholder Road, Mockford', 'A gift: no price tag, please'),
    ('A-1047', 'customer3@example.com', 'SKU-300', 1, 3900, 'cancelled', '3 Placeholder Road, Mockford', NULL),
    ('A-1048', 'customer3@example.com', 'SKU-300', 2, 7800, 'shipped', '3 Placeholder Road, Mockford', NULL);

INSERT INTO gift_cards VALUES ('GC-7001', 2500), ('GC-7002', 10000), ('GC-7003', 0);
