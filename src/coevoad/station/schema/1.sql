-- Creates project format 1. Each later file migrates from the previous format. A released file never changes.

CREATE TABLE inspections (
    number INTEGER PRIMARY KEY, time TEXT NOT NULL, id TEXT NOT NULL, sha256 TEXT, version INTEGER NOT NULL,
    verdict TEXT NOT NULL, score REAL, brightness REAL, detail REAL, sharpness REAL, row TEXT NOT NULL, decision TEXT
);
CREATE INDEX inspections_by_id ON inspections (id);
CREATE INDEX inspections_by_time ON inspections (time);
CREATE INDEX inspections_by_verdict ON inspections (verdict, time);
CREATE INDEX inspections_by_version ON inspections (version);
CREATE TABLE files (
    path BLOB PRIMARY KEY, size INTEGER NOT NULL, stamp TEXT NOT NULL, sha256 TEXT, was_error INTEGER NOT NULL
) WITHOUT ROWID;
CREATE TABLE images (
    sha256 TEXT PRIMARY KEY, file TEXT NOT NULL, name TEXT NOT NULL, bytes INTEGER NOT NULL, time TEXT NOT NULL,
    is_example INTEGER NOT NULL DEFAULT 0, label TEXT, kind TEXT, insisted INTEGER NOT NULL DEFAULT 0
);
CREATE INDEX images_by_age ON images (is_example, time, bytes);
CREATE TABLE pictures (
    number INTEGER PRIMARY KEY REFERENCES inspections, sha256 TEXT NOT NULL REFERENCES images ON DELETE CASCADE,
    waiting_as TEXT, heat BLOB
);
CREATE INDEX pictures_by_image ON pictures (sha256);
CREATE INDEX pictures_waiting ON pictures (waiting_as);
CREATE TABLE versions (
    version INTEGER PRIMARY KEY, model TEXT NOT NULL UNIQUE, time TEXT NOT NULL, name TEXT NOT NULL,
    setting TEXT NOT NULL
);
CREATE TABLE log (
    number INTEGER PRIMARY KEY, time TEXT NOT NULL, action TEXT NOT NULL, detail TEXT NOT NULL
);
CREATE TABLE settings (key TEXT PRIMARY KEY, value TEXT NOT NULL);
