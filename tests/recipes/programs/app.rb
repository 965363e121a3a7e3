# A Rails app that answers one request for each line of input. The test fills in the recipe.
require "rails"
require "active_record/railtie"
require "active_job/railtie"
require "action_controller/railtie"

module Shop
  class Application < Rails::Application
    config.load_defaults 7.2
    config.root = __dir__
    config.eager_load = false
    config.secret_key_base = "test"
    config.hosts.clear
    config.logger = Logger.new($stderr)
    config.log_level = :warn
    config.active_job.queue_adapter = :async
    # What an app may have set already, which would each lose the deadline.
    config.active_record.async_query_executor = :global_thread_pool
    config.active_record.cache_query_log_tags = true
    config.active_record.query_log_tags_format = ENV.fetch("FORMAT").to_sym
    # RECIPE config/application.rb
  end
end
Rails.application.initialize!

class ApplicationController < ActionController::Base
  before_action { Order.connection.execute("SELECT pg_sleep(5)") if params[:slow_login] }
end

class Order < ActiveRecord::Base; end

class SleepJob < ActiveJob::Base
  DONE = Queue.new

  def perform(seconds)
    DONE << Order.connection.select_value("SELECT 'done' FROM pg_sleep(#{seconds})")
  rescue ActiveRecord::QueryCanceled
    DONE << "stopped"
  end
end

module Actions
  def sql = render(json: Order.connection.select_all(params[:sql]).rows)
  def find = render(json: Order.where(id: params[:id]).pluck(:id))
  def hinted = render(json: Order.optimizer_hints("SeqScan(orders)").pluck(Arel.sql("current_query()")))
  def view = render(inline: "<%= Order.connection.execute('SELECT pg_sleep(5)') %>")

  def async
    orders = Order.where("pg_sleep(5) IS NULL").load_async
    sleep 0.2
    render json: orders.to_a
  end

  def write
    Order.transaction do
      Order.create!(id: 99)
      Order.connection.execute("SELECT pg_sleep(5)")
    end
  end

  def late
    Current.deadline -= 60_000
    find
  end

  def job
    Current.deadline -= 60_000
    SleepJob.perform_later(params[:seconds].to_f)
    render json: [SleepJob::DONE.pop]
  end
end

class OrdersController < ApplicationController
  include Actions
end

# As in an engine, or an API: it is no ApplicationController.
class ApiController < ActionController::API
  include Actions
end

Rails.application.routes.draw do
  %w[orders api].product(Actions.instance_methods).each do |controller, action|
    get "#{controller}/#{action}", to: "#{controller}##{action}"
  end
end

$stdout.sync = true
$stdin.each_line do |path|
  response = Rack::MockRequest.new(Rails.application).get(path.strip)
  puts [response.status, response.ok? ? JSON.parse(response.body) : nil].to_json
end
