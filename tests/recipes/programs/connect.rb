# Connects as a Rails app would. Prints the value of one query, and the error of a second.
require "active_record"
require "erb"
require "yaml"

ActiveRecord::Base.configurations = YAML.load(ERB.new(ENV.fetch("DATABASE_YML")).result)
ActiveRecord::Base.establish_connection(:default_env)
connection = ActiveRecord::Base.lease_connection
print connection.select_value(ARGV[0]), " "
begin
  connection.execute(ARGV[1])
rescue ActiveRecord::QueryCanceled => error
  puts error.message
end
