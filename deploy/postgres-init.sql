-- Run once, when the Postgres volume is empty.
\getenv owner_password TWOGEAR_OWNER_PASSWORD
\getenv service_password TWOGEAR_SERVICE_PASSWORD
\getenv temporal_password TEMPORAL_DB_PASSWORD

-- The API and the workers log in as twogear_service. It owns nothing, so row-level security binds it.
CREATE ROLE twogear_app NOLOGIN;
CREATE ROLE twogear_owner LOGIN PASSWORD :'owner_password' IN ROLE twogear_app;
CREATE ROLE twogear_service LOGIN PASSWORD :'service_password' IN ROLE twogear_app;
CREATE DATABASE twogear OWNER twogear_owner;

CREATE ROLE temporal LOGIN PASSWORD :'temporal_password';
CREATE DATABASE temporal OWNER temporal;
CREATE DATABASE temporal_visibility OWNER temporal;

REVOKE ALL ON DATABASE twogear, temporal, temporal_visibility FROM PUBLIC;
GRANT CONNECT ON DATABASE twogear TO twogear_app;
