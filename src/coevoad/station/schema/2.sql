-- Migrates project format 1 to format 2.

INSERT INTO settings VALUES ('project_id', json_quote(lower(hex(randomblob(16)))));

-- Examples and pictures hold separate references to an image. An image is deleted with its last reference.
CREATE TABLE examples (
    sha256 TEXT PRIMARY KEY REFERENCES images, name TEXT NOT NULL, time TEXT NOT NULL, label TEXT, kind TEXT,
    insisted INTEGER NOT NULL DEFAULT 0
);
INSERT INTO examples SELECT sha256, name, time, label, kind, insisted FROM images WHERE is_example ORDER BY rowid;
DROP INDEX images_by_age;
ALTER TABLE images DROP COLUMN name;
ALTER TABLE images DROP COLUMN time;
ALTER TABLE images DROP COLUMN is_example;
ALTER TABLE images DROP COLUMN label;
ALTER TABLE images DROP COLUMN kind;
ALTER TABLE images DROP COLUMN insisted;

-- `status` is "decided", or the inspection's verdict while nobody has decided it.
ALTER TABLE pictures RENAME TO format_1_pictures;
CREATE TABLE pictures (
    number INTEGER PRIMARY KEY REFERENCES inspections, sha256 TEXT NOT NULL REFERENCES images, status TEXT NOT NULL,
    anomaly_map BLOB
);
INSERT INTO pictures
    SELECT number, old.sha256, iif(decision IS NULL, verdict, 'decided'), heat
    FROM format_1_pictures AS old JOIN inspections USING (number);
DROP TABLE format_1_pictures;
CREATE INDEX pictures_by_image ON pictures (sha256, status);
CREATE INDEX pictures_by_status ON pictures (status, number, sha256);

-- The ordered stream that sinks deliver: a row for each inspection and for each decision.
CREATE TABLE events (
    event INTEGER PRIMARY KEY, inspection INTEGER NOT NULL REFERENCES inspections, topic TEXT NOT NULL
);
CREATE TABLE sinks (destination TEXT PRIMARY KEY, cursor INTEGER NOT NULL, error TEXT);
CREATE TRIGGER append_result_event AFTER INSERT ON inspections BEGIN
    INSERT INTO events (inspection, topic) VALUES (new.number, 'results');
END;

-- Append-only. `previous_example` is the image's example before the decision, as JSON; an undo restores it.
CREATE TABLE decisions (
    event INTEGER PRIMARY KEY REFERENCES events, inspection INTEGER NOT NULL REFERENCES inspections,
    time TEXT NOT NULL, decision TEXT, kind TEXT, previous_example TEXT, undoes INTEGER REFERENCES decisions
);
CREATE INDEX decisions_by_inspection ON decisions (inspection);
CREATE INDEX decided_inspections_by_image ON inspections (sha256) WHERE decision IS NOT NULL;

-- Format 1 published no decision. Its decisions come before the cursor, so that no old part is released again.
INSERT INTO events (inspection, topic)
    SELECT number, 'results' FROM inspections
    WHERE number <= coalesce((SELECT CAST(value AS INTEGER) FROM settings WHERE key = 'published'), number)
    ORDER BY number;
INSERT INTO events (inspection, topic) SELECT number, 'decisions' FROM inspections WHERE decision IS NOT NULL;
INSERT INTO decisions (event, inspection, time, decision, kind)
    SELECT event, number, inspections.time, decision, iif(decision = 'bad', kind, NULL)
    FROM events JOIN inspections ON number = inspection LEFT JOIN examples USING (sha256)
    WHERE topic = 'decisions';
INSERT INTO sinks (destination, cursor)
    SELECT '', (SELECT coalesce(max(event), 0) FROM events) FROM settings WHERE key = 'published';
INSERT INTO events (inspection, topic)
    SELECT number, 'results' FROM inspections
    WHERE number > (SELECT CAST(value AS INTEGER) FROM settings WHERE key = 'published') ORDER BY number;

-- Append-only. The latest row names the live version, and `rollback_to` the row that a rollback restores.
CREATE TABLE activations (
    activation INTEGER PRIMARY KEY, version INTEGER NOT NULL REFERENCES versions,
    rollback_to INTEGER REFERENCES activations
);
INSERT INTO activations
    SELECT stack.key + 1, stack.value, nullif(stack.key, 0)
    FROM settings, json_each(settings.value) AS stack WHERE settings.key = 'live' ORDER BY stack.key;
-- A model's identity depends on its format, so `model` is computed again after an upgrade.
ALTER TABLE versions ADD COLUMN model_format INTEGER NOT NULL DEFAULT 2;

-- Frames that are acquired and not yet recorded. The content of frame N is the file spool/N, if `bytes` is above 0.
CREATE TABLE spool (
    frame INTEGER PRIMARY KEY AUTOINCREMENT, source TEXT NOT NULL, path BLOB NOT NULL, sha256 TEXT,
    bytes INTEGER NOT NULL, acquired_ns INTEGER NOT NULL, delay REAL NOT NULL, due REAL NOT NULL, cause TEXT,
    error TEXT, is_renamed INTEGER NOT NULL, attempt_count INTEGER NOT NULL DEFAULT 0
);
CREATE INDEX spool_by_age ON spool (acquired_ns);
CREATE INDEX spool_with_content ON spool (bytes) WHERE bytes > 0;
CREATE TABLE frame_errors (number INTEGER PRIMARY KEY REFERENCES inspections, cause TEXT NOT NULL);

-- The last known state of each file of a watched directory. See sources/file_tracker.py.
ALTER TABLE files RENAME COLUMN stamp TO times;
ALTER TABLE files ADD COLUMN inode TEXT;
ALTER TABLE files ADD COLUMN completeness TEXT NOT NULL DEFAULT 'complete';
ALTER TABLE files ADD COLUMN written_size INTEGER NOT NULL DEFAULT 0;
ALTER TABLE files ADD COLUMN prefix_sha256 TEXT;
ALTER TABLE files ADD COLUMN write_count INTEGER NOT NULL DEFAULT 1;
ALTER TABLE files ADD COLUMN is_deleted INTEGER NOT NULL DEFAULT 0;
ALTER TABLE files ADD COLUMN frame INTEGER;
ALTER TABLE files DROP COLUMN was_error;
CREATE INDEX files_by_inode ON files (inode);

DELETE FROM settings WHERE key IN ('live', 'published');
